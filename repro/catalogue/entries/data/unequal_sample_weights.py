from ....core.outcome import Verdict
from ...entry import Bug, Topic

BUG = Bug(
    id="unequal-sample-weights",
    title="samples or tokens weigh differently on different ranks",
    topic=Topic.DATA,
    symptom=Verdict.MISMATCH,
    cause="A mean of means is the mean of all only if each is over the same number of items. One process with the "
    "whole batch weighs all alike.",
    trigger="A loss averaged on each rank or micro-batch over a count that varies: unpadded tokens, masked elements, "
    "class weights or the batch size.",
    advice="Sum the loss, multiply it by the world size, and divide it by the count of the whole step, all-reduced "
    "over the ranks.",
    links=("https://github.com/huggingface/transformers/pull/34191",),
)
