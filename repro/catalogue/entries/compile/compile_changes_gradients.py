from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="compile-changes-gradients",
    title="compiled code gives other gradients than the code as written",
    topic=Topic.COMPILE,
    symptom=Verdict.MISMATCH,
    cause="The graph that torch.compile captured, or what its backend made of it, differs from eager mode.",
    trigger="A fault in a backend or a custom pass, a branch on is_compiling(), or state that the graph has frozen.",
    advice="Try torch.compile(..., backend='eager') and then 'aot_eager' to find the stage that is wrong. Until it is "
    "mended, keep that part out of the graph with torch.compiler.disable.",
    no_diff="it is a symptom of many faults, of a compiler or of a script, and not one place",
)
