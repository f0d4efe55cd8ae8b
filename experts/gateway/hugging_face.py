"""The routes of the BLOOM inference server and of text-generation-inference."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from experts.errors import few
from experts.gateway import bodies
from experts.gateway.job import Token
from experts.gateway.problems import Invalid, Problem
from experts.gateway.sampling import Sampling
from experts.gateway.service import Gateway, GenerationRequest

_NEW_TOKENS = 20  # transformers' default


class Parameters(bodies.Body):
    neutral: ClassVar[dict[str, object]] = {"best_of": 1, "typical_p": 1, "num_return_sequences": 1}

    max_new_tokens: bodies.Count | None = None
    do_sample: bool | None = None
    temperature: bodies.Temperature | None = None
    top_k: bodies.TopK | None = None
    top_p: bodies.TopP | None = None
    repetition_penalty: bodies.RepetitionPenalty = 1.0
    seed: bodies.Seed | None = None
    stop: bodies.Stops = []  # noqa: RUF012
    return_full_text: bool | None = None
    details: bool = False
    adapter_id: str | None = None

    def sampling(self) -> Sampling:
        """Without `do_sample`, any setting that only sampling has asks for it."""
        implied = any(value is not None for value in (self.temperature, self.top_k, self.top_p))
        samples = implied if self.do_sample is None else self.do_sample
        return Sampling(
            temperature=(1.0 if self.temperature is None else self.temperature) if samples else 0.0,
            top_k=self.top_k or 0,
            top_p=1.0 if self.top_p is None else self.top_p,
            repetition_penalty=self.repetition_penalty,
            seed=bodies.seed_or_random(self.seed),
        )


class Generation(bodies.Body):
    ignored: ClassVar[frozenset[str]] = frozenset({"options"})

    inputs: str
    model: Any = None
    parameters: Parameters = Parameters()
    stream: bool = False


def error_body(problem: Problem) -> dict[str, Any]:
    return {"error": str(problem), "error_type": problem.kind}


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.post("/")  # InferenceClient's
    @router.post("/generate")
    @router.post("/generate_stream")
    async def generate(request: Request) -> Response:
        path = request.scope["path"]
        body = await bodies.read(request, Generation, gateway.limits.max_body_bytes)
        wanted, sampling = body.parameters, body.parameters.sampling()
        count = wanted.max_new_tokens or min(_NEW_TOKENS, gateway.limits.max_new_tokens)
        if wanted.adapter_id and wanted.adapter_id not in gateway.models:
            raise Invalid(
                f"adapter_id {wanted.adapter_id!r:.100} is not one of: {few(gateway.models)}", "adapter_id"
            )
        spec = GenerationRequest(
            body.inputs,
            count,
            sampling,
            wanted.stop,
            True,
            ("inputs", "max_new_tokens"),
            wanted.adapter_id or body.model,
        )
        answer = await gateway.answer(request, spec)
        full = path == "/generate" if wanted.return_full_text is None else wanted.return_full_text

        def summary(tokens: list[Token]) -> dict[str, Any]:
            details = {
                "finish_reason": tokens[-1].finish,
                "generated_tokens": len(tokens),
                "input_length": answer.prompt_tokens,
                "seed": sampling.seed if sampling.temperature else None,
            }
            text = body.inputs * full + "".join(token.text for token in tokens)
            return {"generated_text": text, "details": details if wanted.details else None}

        async def events() -> AsyncIterator[dict[str, Any]]:
            tokens = []
            async for token in answer.tokens:
                tokens.append(token)
                ending = summary(tokens) if token.finish else {"generated_text": None, "details": None}
                yield {"index": len(tokens), "token": _describe(token), **ending}

        if path == "/generate_stream" or body.stream:
            return bodies.stream(events(), error_body)
        result = summary(tokens := [token async for token in answer.tokens])
        if details := result.pop("details"):
            result["details"] = {**details, "prefill": [], "tokens": list(map(_describe, tokens))}
        return JSONResponse([result])

    return router


def _describe(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
