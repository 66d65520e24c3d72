import pytest


def pytest_addoption(parser):
    parser.addoption("--backend", default="auto", help="of the `target` fixture: auto, triton or torch")


@pytest.fixture(scope="session")
def target(pytestconfig):
    """The conformance target in float32, on a GPU where there is one."""
    from harness.engine import load_model
    from tests.tiny import TARGET

    return load_model(TARGET, dtype="float32", backend=pytestconfig.getoption("backend"))


@pytest.fixture(scope="session")
def drafters(target, tmp_path_factory):
    """One of each strategy. The draft model is the target with noise, so it is often wrong."""
    import torch
    from transformers import AutoModelForCausalLM

    from strategies.dflash import DFlash, DSpark
    from strategies.draft import DraftModel
    from strategies.eagle import Eagle
    from strategies.eagle3 import Eagle3
    from strategies.medusa import Medusa
    from strategies.mtp import Mtp
    from strategies.ngram import NGram
    from tests.tiny import CONFORMANCE, TARGET, save

    torch.manual_seed(0)
    noisy = AutoModelForCausalLM.from_pretrained(TARGET).requires_grad_(False)
    for parameter in noisy.parameters():
        parameter += 0.5 * parameter.std() * torch.randn_like(parameter)
    return {
        "draft": DraftModel(target, save(noisy, tmp_path_factory.mktemp("draft"))),
        "ngram": NGram(target),
        "dflash": DFlash(target, str(CONFORMANCE / "dflash2")),
        "dspark": DSpark(target, str(CONFORMANCE / "dspark")),
        "medusa": Medusa(target, str(CONFORMANCE / "medusa")),
        "eagle3": Eagle3(target, str(CONFORMANCE / "eagle3")),
        "eagle": Eagle(target, str(CONFORMANCE / "eagle")),
        "mtp": Mtp(target, str(CONFORMANCE / "mtp")),
    }
