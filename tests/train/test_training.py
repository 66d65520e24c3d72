"""The trainer, end to end on the tiny target."""

import json
from dataclasses import replace

import pytest
import torch
from rich.console import Console
from rich.progress import Progress
from safetensors.torch import load_file

import harness
from harness.config.composer import Composer
from harness.engine import load_model, shapes
from harness.engine.checkpoint import FORMAT_VERSION
from harness.errors import UserError
from harness.train import scripts
from harness.train.__main__ import main
from harness.train.config import read_config
from harness.train.corpus import CorpusBuilder
from harness.train.loop import Loop
from harness.train.overlap import load_turns
from harness.train.run import train
from harness.train.store import read_examples
from harness.workloads import DatasetConfig, load_workload
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from tests.tiny import CONFORMANCE, TARGET, decode, outputs, traces

DRAFTERS = {"eagle3": Eagle3, "medusa": Medusa}
PEOPLE = ["Mia", "Oto", "Uri", "Lea"]
QUESTIONS = [f"Be {name}, who sells kites." for name in PEOPLE] + [
    f"Write about {name} in Oslo." for name in PEOPLE
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    folder = tmp_path_factory.mktemp("training")
    (folder / "prompts.txt").write_text("\n".join(QUESTIONS))
    return folder


def overrides(workspace, name, *extra):
    return [
        f"model.path={TARGET}",
        "model.dtype=float32",
        "device=cpu",  # On a GPU, training is not reproducible to the bit.
        f"output_dir={workspace / name}",
        f"cache_dir={workspace / 'cache'}",
        "dataset=file",
        f"dataset.path={workspace / 'prompts.txt'}",
        "data.temperatures=[0]",
        "data.max_new_tokens=96",
        "data.held_out=0",
        "recipe.vocabulary=64",
        "optimiser.epochs=3",
        "optimiser.sequence_length=256",
        "optimiser.sequences_per_step=1",
        *extra,
    ]


def run(*arguments):
    return train(read_config(Composer(overrides(*arguments), "train")), Console(quiet=True))


@pytest.fixture(scope="module", params=DRAFTERS)
def overfitted(request, workspace):
    name = request.param
    return (
        name,
        workspace / name,
        run(workspace, name, f"strategy={name}", "optimiser.epochs=40", "optimiser.learning_rate=0.03"),
    )


def test_decoding_accepts_at_the_first_position_what_training_reported(overfitted):
    _, _, report = overfitted
    accuracy = report["best"]["held_out"]["accuracy"][0]
    assert accuracy > 0.7
    assert report["acceptance"][0]["first_position"] == pytest.approx(accuracy, abs=0.1)


def test_acceptance_is_shown_within_and_beyond_the_training_length(overfitted, tmp_path):
    name, folder, report = overfitted
    (tmp_path / "prompts.txt").write_text(f"{QUESTIONS[0]}\n{' '.join(QUESTIONS * 2)}")
    results = harness.run(
        f"model.path={TARGET} strategy={name} strategy.path={folder / 'drafter'} max_new_tokens=24 "
        f"dataset=file dataset.path={tmp_path / 'prompts.txt'} output_dir={tmp_path / 'run'} report=false"
    )
    contexts, length = results.select(strategy=name).contexts, report["optimiser"]["sequence_length"]
    within, beyond = contexts[contexts["context_to"] < length], contexts[contexts["context_from"] >= length]
    assert within["acceptance_rate"].max() > beyond["acceptance_rate"].max() >= 0


def test_both_copies_carry_the_format_version(overfitted):
    _, folder, _ = overfitted
    for copy in ("drafter", "compact"):
        assert json.loads((folder / copy / "config.json").read_bytes())["specsweep_format"] == FORMAT_VERSION


def test_the_compact_copy_decodes_as_the_export_does(target, overfitted):
    name, folder, _ = overfitted
    full, compact = (DRAFTERS[name](target, str(folder / copy)) for copy in ("drafter", "compact"))
    means = [
        sum(emitted for trace in found for *_, emitted in trace) / sum(map(len, found))
        for found in (
            traces(decode(target, each, shapes.dynamic(), batch_size=6)) for each in (full, compact)
        )
    ]
    assert means[0] == pytest.approx(means[1], rel=0.03)  # The export's head is rounded to bfloat16.
    assert not any("lm_head" in key for key in load_file(folder / "compact/model.safetensors"))


def test_the_export_has_the_names_that_vllm_loads(overfitted):
    name, folder, _ = overfitted
    found = set(load_file(folder / "drafter/model.safetensors"))
    config = json.loads((folder / "drafter/config.json").read_bytes())
    if name == "eagle3":
        assert found == set(load_file(CONFORMANCE / "eagle3-specforge/model.safetensors"))
        assert (config["architectures"], config["draft_vocab_size"]) == (["LlamaForCausalLMEagle3"], 64)
    else:
        blocks = {f"blocks.{k}.layers.0.{kind}" for k in range(4) for kind in ("weight", "bias")}
        assert found == blocks | {"token_map", *(f"lm_heads.{k}.weight" for k in range(4))}
        assert (config["medusa_fc_bias"], config["truncated_vocab_size"]) == (True, 64)


def test_the_card_gives_the_data_the_recipe_and_the_acceptance(target, overfitted):
    _, folder, report = overfitted
    prompts = [[256, 258, *question.encode(), 259] for question in QUESTIONS]
    tokens = sum(map(len, outputs(decode(target, prompts=prompts, tokens=96, batch_size=8))))
    card = (folder / "drafter/README.md").read_text()
    assert f"| Training | 8 | {tokens} |" in card
    assert "| `optimiser.epochs` | `40` |" in card
    assert f"| {report['acceptance'][1]['accepted_length']:.2f} |" in card
    assert "On the training conversations" in card
    assert (folder / "loss.png").read_bytes().startswith(b"\x89PNG")


def block_overrides(workspace, *extra):
    given = overrides(workspace, "dflash", "strategy=dflash", "recipe.depth=3", "recipe.layers=1", *extra)
    return [each for each in given if not each.startswith("recipe.vocabulary")]


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.slow)])
def test_a_block_drafter_learns_and_is_saved_as_z_labs_are(workspace, tmp_path, dtype):
    settings = ("optimiser.epochs=20", "optimiser.learning_rate=0.02", f"model.dtype={dtype}")
    arguments = block_overrides(workspace, *settings, f"output_dir={tmp_path}")
    report = train(read_config(Composer(arguments, "train")), Console(quiet=True))
    accuracy, chain = report["best"]["held_out"]["accuracy"], report["acceptance"][0]
    assert accuracy[0] > 0.6 and accuracy[2] > 0.4
    assert chain["accepted_length"] == pytest.approx(report["best"]["held_out"]["chain_length"], rel=0.25)
    published = {
        name for name in load_file(CONFORMANCE / "dflash/model.safetensors") if "layers.1" not in name
    }
    assert set(load_file(tmp_path / "drafter/model.safetensors")) == published


def test_a_block_drafter_reads_only_taps_that_servers_agree_on(workspace, capsys):
    assert "blocks 1 to 7" in refusal(capsys, block_overrides(workspace, "recipe.taps=[2,8]"))


@pytest.mark.parametrize("stop", [1, 6])
def test_a_stopped_run_resumes_to_the_same_weights(workspace, monkeypatch, stop):
    settings = ("optimiser.save_every=2", "optimiser.evaluate_every=4", "data.held_out=1")
    monkeypatch.setattr("harness.train.run.measure", lambda drafter, items: [])
    whole, step, steps = run(workspace, "whole", *settings), Loop._step, []

    def dying(self, number):
        steps.append(number)
        if steps.count(stop) == 1 and number == stop:
            raise KeyboardInterrupt
        return step(self, number)

    monkeypatch.setattr(Loop, "_step", dying)
    with pytest.raises(KeyboardInterrupt):
        run(workspace, f"broken{stop}", *settings)
    assert run(workspace, f"broken{stop}", *settings)["history"] == whole["history"]
    assert steps[stop] == (stop - 1) // 2 * 2 + 1
    files = [load_file(workspace / name / "drafter/model.safetensors") for name in ("whole", f"broken{stop}")]
    torch.testing.assert_close(*files, atol=0, rtol=0)


def test_the_target_writes_its_own_corpus_which_can_be_used_again(workspace, monkeypatch, tmp_path):
    monkeypatch.setattr("harness.train.run.measure", lambda drafter, items: [])
    settings = [
        o for o in overrides(tmp_path, "own", "data.scripts=6", "optimiser.epochs=1") if "dataset" not in o
    ]
    first = train(read_config(Composer(settings, "train")), Console(quiet=True))
    (corpus,) = (tmp_path / "cache").glob("corpus-*")
    assert {example.group for file in corpus.glob("*.parquet") for example in read_examples(file)} == set(
        "012345"
    )

    again = [
        *settings,
        f"data.corpus={corpus}",
        f"cache_dir={tmp_path / 'empty'}",
        f"output_dir={tmp_path / 'again'}",
    ]
    second = train(read_config(Composer(again, "train")), Console(quiet=True))
    assert [record["loss"] for record in second["history"]] == pytest.approx(
        [r["loss"] for r in first["history"]], rel=1e-3
    )


def test_a_users_own_answers_are_trained_on(target, workspace, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.train.run.measure", lambda drafter, items: [])
    texts = ["One?", "First.", "Two?", "Second."]
    messages = [
        {"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, texts, strict=True)
    ]
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": messages}))
    run(tmp_path, "given", f"dataset.path={tmp_path / 'chats.jsonl'}")
    (example,) = read_examples(next((tmp_path / "cache").glob("corpus-*/*.parquet")))
    trained = [token for token, kept in zip(example.ids, example.answer, strict=True) if kept]
    assert target.tokenizer.decode(trained) == "First.<|eos|>Second.<|eos|>"


def corpus(folder, target, *extra):
    """The text of the corpus that the trainer would use, with the cache in `folder`."""
    config = read_config(Composer(overrides(folder, "unused", "data.max_new_tokens=4", *extra), "train"))
    config = replace(config, dataset=None) if "data.scripts=1" in extra else config
    builder = CorpusBuilder(config, target, config.dataset and load_turns(config.dataset), ())
    _, items = builder.build(Progress(console=Console(quiet=True)))
    return [target.tokenizer.decode(item.example.ids) for item in items], items[0].file


@pytest.mark.parametrize("edited", ["answers", "template", "topics"])
def test_the_cache_never_serves_what_was_edited_since(target, tmp_path, monkeypatch, edited):
    chat = [{"role": "user", "content": "One?"}, {"role": "assistant", "content": "WORD it is."}]
    file, text, extra = {
        "answers": ("chats.jsonl", json.dumps({"messages": chat}), "dataset.path={}"),
        "template": ("chat.jinja", "WORD {{ messages[0].content }}", "+model.chat_template={}"),
        "topics": (
            "tasks.yaml",
            "{words: {}, tasks: {t: {weight: 1, steps: [{prompts: [WORD], tokens: 4}]}}}",
            "data.scripts=1",
        ),
    }[edited]
    (tmp_path / "prompts.txt").write_text(QUESTIONS[0])
    if edited == "topics":
        monkeypatch.setattr(scripts, "FILES", [tmp_path / file, *scripts.FILES[1:]])
    for word in ("Old", "New"):
        (tmp_path / file).write_text(text.replace("WORD", word))
        assert word in corpus(tmp_path, target, extra.format(tmp_path / file))[0][0]


def test_the_cache_serves_only_the_dtype_that_filled_it(target, tmp_path):
    (tmp_path / "prompts.txt").write_text(QUESTIONS[0])
    targets = (target, target, load_model(TARGET, "bfloat16"))
    assert len({corpus(tmp_path, each)[1] for each in targets}) == 2
    assert len(list((tmp_path / "cache").glob("corpus-*"))) == 2


def test_damage_in_the_cache_is_mended_or_named(target, tmp_path):
    (tmp_path / "prompts.txt").write_text(QUESTIONS[0])
    _, features = corpus(tmp_path, target)
    shapes = {name: tensor.shape for name, tensor in load_file(features).items()}
    features.write_bytes(features.read_bytes()[:-9])
    assert {name: t.shape for name, t in load_file(corpus(tmp_path, target)[1]).items()} == shapes
    (shard,) = (tmp_path / "cache").glob("corpus-*/*.parquet")
    shard.write_bytes(shard.read_bytes().replace(b"kites.", b"kitez.", 1))
    with pytest.raises(UserError, match=shard.name):
        corpus(tmp_path, target)


def refusal(capsys, arguments):
    with pytest.raises(SystemExit) as exit_:
        main(arguments)
    assert exit_.value.code != 0
    return capsys.readouterr().err


def test_an_overlap_with_an_evaluation_set_is_refused(workspace, tmp_path, capsys):
    builtin = load_workload(DatasetConfig()).conversations[20]
    (tmp_path / "leak.jsonl").write_text(
        json.dumps({"prompt": f"Please help:\n{builtin.turns[0].upper()}  Thanks!"})
    )
    leak = overrides(workspace, "leak", f"dataset.path={tmp_path / 'leak.jsonl'}")
    assert f"overlaps prompt {builtin.prompt_id} of builtin" in refusal(capsys, leak)
    (tmp_path / "mine.txt").write_text("Unrelated\nbe mia who sells kites\n")
    mine = overrides(workspace, "leak", f"data.evaluation=[{tmp_path / 'mine.txt'}]")
    assert "conversation 0 overlaps prompt 1" in refusal(capsys, mine)
    assert "is an evaluation set" in refusal(capsys, overrides(workspace, "leak", "dataset.name=gsm8k"))
    assert not (workspace / "leak").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("strategy=ngram", "nothing to train"),
        ("optimiser.epochs=0", "optimiser.epochs=0 is not valid"),
        ("optimiser.epoch=2", "optimiser.epoch"),
        ("recipe.depth=two", "recipe.depth='two' is not valid"),
        ("recipe.taps=[1,2,99]", "run from 0 to 8"),
        ("data.corpus=nowhere", "the dataset would be ignored"),
        ("recipe.discount=0", "recipe.discount=0 is not valid"),
        *(
            (f"{key}=1000000000", f"{key}=1000000000 is not valid")
            for key in (
                *("data.scripts", "data.max_length", "optimiser.epochs", "optimiser.sequence_length"),
                *("recipe.depth", "recipe.intermediate_size", "recipe.head_size"),
            )
        ),
    ],
)
def test_a_mistake_gets_a_message(workspace, capsys, override, message):
    arguments = [
        o for o in overrides(workspace, "mistake", override) if not o.startswith("recipe.vocabulary")
    ]
    assert message in refusal(capsys, arguments)


def test_a_corpus_that_is_none_is_refused(workspace, capsys):
    arguments = [o for o in overrides(workspace, "mistake", "data.corpus=nowhere") if "dataset" not in o]
    assert "no source.json" in refusal(capsys, arguments)


def test_a_folder_is_never_shared_between_runs(workspace, overfitted, capsys, monkeypatch):
    name, folder, _ = overfitted
    before = (folder / "drafter/model.safetensors").read_bytes()
    assert "differs in: optimiser" in refusal(capsys, overrides(workspace, name, f"strategy={name}"))
    assert (folder / "drafter/model.safetensors").read_bytes() == before
    monkeypatch.setattr("harness.train.run.plugin_code", lambda *_: "edited")
    assert "recipe_code" in refusal(capsys, overrides(workspace, name, f"strategy={name}"))
    assert "holds other files" in refusal(capsys, overrides(workspace, "."))
