# transformers' generate(): plain, assisted (strategy=draft) and with prompt lookup (strategy=ngram).
_target_: harness.runners.transformers.TransformersRunner
