from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="rendezvous-host-left",
    title="the launcher that held the rendezvous has gone",
    topic=Topic.LAUNCH,
    symptom=Verdict.HANG,
    cause="One torchrun hosts the store that the others poll. This one had reached it, and then lost it.",
    trigger="The first node failed or was stopped; or several jobs share one --rdzv-endpoint, and the first of them "
    "has finished.",
    advice="Read the first node's log for the real error. Give each job its own port: on one node, --standalone or "
    "--rdzv-endpoint=localhost:0.",
    links=("https://github.com/wenet-e2e/wespeaker/issues/171",),
    signatures=(
        r"RendezvousConnectionError: The connection to the C10d store has failed",
        r"has failed to (shutdown|send a keep-alive).{0,200}RendezvousConnectionError",
    ),
    clues=(r"_call_store|has failed to (shutdown|send a keep-alive)",),
    overrules=("rendezvous-unreachable",),
)
