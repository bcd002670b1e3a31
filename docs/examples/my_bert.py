"""A workload on a pretrained model. Run it with: ddp-repro matrix --matrix docs/examples/matrix.yaml"""

from typing import Any

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

NAME = "google-bert/bert-base-uncased"
SUBJECTS = ("the film", "this book", "our dinner", "the concert")
OPINIONS = ("was dull", "was a delight", "went on too long", "moved me", "fell flat", "beat every hope")


def factory() -> tuple[Any, list[dict[str, Any]], Any]:
    model = AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=2)
    texts = [f"{subject} {opinion}" for subject in SUBJECTS for opinion in OPINIONS]
    rows = AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="pt")
    rows["labels"] = torch.arange(len(texts)) % 2
    batches = [{key: values[start : start + 3] for key, values in rows.items()} for start in range(0, len(texts), 3)]
    return model, batches, lambda model, batch: model(**batch).loss
