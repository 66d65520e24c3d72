# A chain that stops before the first depth whose confidence is below `threshold`.
_target_: harness.engine.shapes.adaptive
threshold: 0.5  # from 0, which never stops, to 1
