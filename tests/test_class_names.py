"""A newcomer should find each class from its name."""

import re
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_no_two_modules_define_a_class_of_one_name():
    modules = defaultdict(list)
    for folder in ("harness", "strategies", "kernels"):
        for file in (ROOT / folder).rglob("*.py"):
            for name in re.findall(r"^class ([A-Z]\w*)", file.read_text("utf-8"), re.MULTILINE):
                modules[name].append(str(file.relative_to(ROOT)))
    assert "Engine" in modules
    assert {name: files for name, files in modules.items() if len(files) > 1} == {}
