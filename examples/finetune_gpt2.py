"""Fine-tune a Hugging Face model on the lines of a text file. Needs `pip install transformers`."""

from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from trainsweep import Settings, Workload


def workload(data, name="distilbert/distilgpt2"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    lines = [line for line in data.read_text(encoding="utf-8").splitlines() if " " in line.strip()]

    def collate(texts):
        batch = tokenizer(texts, padding=True, truncation=True, max_length=128, return_tensors="pt")
        batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return batch

    return Workload(
        model=AutoModelForCausalLM.from_pretrained(name),
        dataset=lines,
        collate=collate,
        loss=lambda model, batch: model(**batch).loss,
        optimizer=partial(torch.optim.AdamW, lr=5e-5),
        clip_grad_norm=1.0,
        baseline=Settings(batch_size=8),
    )
