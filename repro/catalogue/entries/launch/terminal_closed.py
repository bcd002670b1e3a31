from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="terminal-closed",
    title="the job ended with its terminal",
    topic=Topic.LAUNCH,
    symptom=Verdict.CRASH,
    cause="A terminal that closes sends SIGHUP. torchrun installs its own handler for it and stops the ranks, so "
    "nohup does not protect them.",
    trigger="An SSH session ends while torchrun runs in it, even in the background.",
    advice="Start the job inside tmux or screen, or with setsid.",
    links=("https://github.com/keyu-tian/SparK/issues/19",),
    signatures=(r"Process \d+ got signal: 1\b", r"Received (1|Signals\.SIGHUP) death signal"),
)
