"""A small question-answering service: embed the question, find passages, rerank them, and stream the answer."""

from contextlib import nullcontext
from pathlib import Path
from threading import Thread

import torch
from transformers import TextIteratorStreamer

RERANKED = 12
NEW_TOKENS = 4


class Service:
    """Each model is an object with `.model` and `.tokenizer`. `stage` is told which part is running."""

    def __init__(self, embedder, reranker, chat):
        self.embedder, self.reranker, self.chat = embedder, reranker, chat
        self.passages = Path(__file__).with_name("passages.txt").read_text(encoding="utf-8").splitlines()
        self.index = self.embed(self.passages)

    @torch.inference_mode()
    def embed(self, texts):
        inputs = self.embedder.tokenizer(texts, padding=True, return_tensors="pt").to(self.embedder.model.device)
        states = self.embedder.model(**inputs).last_hidden_state * inputs["attention_mask"][..., None]
        return torch.nn.functional.normalize(states.sum(dim=1))

    @torch.inference_mode()
    def rerank(self, question, passages):
        inputs = self.reranker.tokenizer([question] * len(passages), passages, padding=True, return_tensors="pt")
        scores = self.reranker.model(**inputs.to(self.reranker.model.device)).logits[:, 0]
        return [passages[place] for place in scores.argsort(descending=True).tolist()]

    def answer(self, question, stage=nullcontext):
        with stage("retrieve"):
            nearest = (self.index @ self.embed([question])[0]).topk(RERANKED).indices.tolist()
        with stage("rerank"):
            best, *_ = self.rerank(question, [self.passages[place] for place in nearest])
        inputs = self.chat.tokenizer(f"{best}\nQ: {question}\nA:", return_tensors="pt").to(self.chat.model.device)
        streamer = TextIteratorStreamer(self.chat.tokenizer, skip_prompt=True)

        def generate():
            with stage("generate"):
                self.chat.model.generate(
                    **inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, streamer=streamer
                )

        Thread(target=generate).start()
        return streamer
