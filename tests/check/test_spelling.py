"""No verdict or warning depends on how a script is spelt. The expected ones come from the other tests' tables."""

import ast
from pathlib import Path

import pytest
import test_check_cases
import test_check_data
import test_check_scripts
import test_reference
import test_sharded
import test_state
from respelling import respell

IN_CI = (
    "cases/everyday_raw.py",
    "cases/token_mean.py",
    "cases/sound_lr_scaled.py",
    "feeds.py cycled",
    "feeds.py endless",
    "feeds.py repeated",
    "feeds.py sliced_order",
    "handed_over.py limit_by_world",
    "recomputed.py other_library",
    "feeds.py evaluated_midway",
)
AS_THE_ORIGINAL = None  # for a script that no table has
SOUND = ("match", [])


def expectations():
    """For each script with its arguments: the verdict, and the bugs of the findings and then of the warnings."""
    found = {f"cases/{name}.py": (case.verdict, [case.bug]) for name, case in test_check_cases.CASES.items()}
    found |= {f"cases/{name}.py": SOUND for name in test_check_cases.SOUND}
    for name, feed in test_check_data.FEEDS.items():
        found[f"feeds.py {name}"] = ("mismatch" if feed.status else "match", [feed.bug])
        found |= {f"feeds.py {name} cured": SOUND} if feed.has_a_cure else {}
    found |= {f"feeds.py {name}": SOUND for name in test_check_data.SOUND}
    for name, expected in test_check_scripts.REPORTED.items():
        script, *arguments = name.split()
        found[" ".join([f"reported/{script}.py", *arguments])] = expected
    for script, table in (
        ("slips.py", test_check_scripts.SLIPS),
        ("recomputed.py", test_reference.RECOMPUTED),
        ("handed_over.py", test_reference.HANDED_OVER),
        ("state.py", test_state.FAULTS),
    ):
        for name, (bug, *_) in table.items():
            hangs = bug in ("uneven-inputs", "collective-mismatch")
            found[f"{script} {name}"] = ("hang" if hangs else "mismatch", [bug])
    found |= {f"state.py {name} --cured": SOUND for name in test_state.FAULTS}
    found |= {f"{script} sound": SOUND for script in ("recomputed.py", "handed_over.py")}
    others = [f"--ranks {ranks} sharded.py {name}" for name, (ranks, *_) in test_sharded.CASES.items()]
    for function in ast.parse((Path(__file__).with_name("scripts") / "habits.py").read_text()).body:
        if isinstance(function, ast.FunctionDef) and not function.args.args:
            others.append(f"habits.py {function.name}")
    others += ["reported/task_module.py teacher", "reported/undivided.py plain", "launchers.py trainer"]
    return found | dict.fromkeys(others, AS_THE_ORIGINAL)


EXPECTED = expectations()


@pytest.mark.parametrize(
    "command", [pytest.param(command, marks=[] if command in IN_CI else [pytest.mark.suites]) for command in EXPECTED]
)
def test_a_respelt_script_is_judged_as_the_original(command, check, forked, scripts, work):
    def run(source):
        (work / "train.py").write_text(source)
        result = check(*forked, *("train.py" if word == script else word for word in command.split()))
        return (result.verdict, result.bugs + result.warned), result.text

    [script] = [word for word in command.split() if word.endswith(".py")]
    original = (scripts / script).read_text()
    judged, text = run(respell(original))
    assert judged == (EXPECTED[command] or run(original)[0]), text


def test_every_script_of_the_sample_exists():
    assert set(IN_CI) <= set(EXPECTED)


def test_respelling_leaves_no_name_or_number_of_the_scripts_own():
    source = "class Net(Module):\n    def forward(self, x):\n        self.rate = 0.1\n        return x * 2"
    words = respell(f"from torch.nn import Module\n{source}").replace(":", " ").replace("(", " ").split()
    assert {"Module", "forward", "float", "int"} <= set(words)
    assert not any(old in word for word in words for old in ("Net", "self", "rate", "x,", "x)"))
