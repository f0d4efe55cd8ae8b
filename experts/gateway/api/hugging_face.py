"""The routes of the BLOOM inference server and of text-generation-inference."""

from collections.abc import AsyncIterator
from typing import Any, ClassVar

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from experts.errors import few
from experts.gateway.api import bodies
from experts.gateway.job import Token
from experts.gateway.problems import Invalid, Problem
from experts.gateway.sampling import Sampling
from experts.gateway.service import Gateway, GenerationRequest

_NEW_TOKENS = 20  # transformers' default


class Parameters(bodies.Body):
    neutral: ClassVar[dict[str, object]] = {
        "best_of": 1,
        "num_return_sequences": 1,
        "num_beams": 1,
        "top_n_tokens": 0,
        "frequency_penalty": 0,
        "watermark": False,
        "decoder_input_details": False,
    }

    max_new_tokens: bodies.Count | None = None
    do_sample: bool | None = None
    temperature: bodies.Temperature | None = None
    top_k: bodies.TopK | None = None
    top_p: bodies.Share | None = None
    typical_p: bodies.Share | None = None
    truncate: bodies.Count | None = None
    repetition_penalty: bodies.RepetitionPenalty | None = None
    seed: bodies.Seed | None = None
    stop: bodies.Stops = []  # noqa: RUF012
    return_full_text: bool | None = None
    details: bool = False
    adapter_id: str | None = None

    def sampling(self, defaults: Sampling) -> Sampling:
        """As in text-generation-inference, a setting that changes chances overrules `do_sample: false`."""
        shares, top_k = (self.temperature, self.top_p, self.typical_p), self.top_k
        if self.do_sample is None:
            samples = any(one is not None for one in (self.temperature, self.top_p, top_k))
        else:
            samples = self.do_sample
        if not (samples or any(one not in (None, 1) for one in shares) or (top_k or 0) > 0):
            return bodies.sampling_of(self, defaults, temperature=0.0)
        usual = defaults.temperature or 1.0
        return bodies.sampling_of(
            self, defaults, temperature=usual if self.temperature is None else self.temperature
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
        body = await bodies.read(request, Generation, gateway.limits)
        wanted, sampling = body.parameters, body.parameters.sampling(gateway.sampling)
        if wanted.adapter_id and wanted.adapter_id not in gateway.models:
            raise Invalid(
                f"adapter_id {wanted.adapter_id!r:.100} is not one of: {few(gateway.models)}", "adapter_id"
            )
        prompt = (await gateway.encode(body.inputs))[-(wanted.truncate or 0) :]
        spec = GenerationRequest(
            [prompt],
            wanted.max_new_tokens,
            sampling,
            ("inputs", "max_new_tokens"),
            gateway.ends,
            model=wanted.adapter_id or body.model,
            usual_new_tokens=_NEW_TOKENS,
            stops=wanted.stop,
            keep_stop=True,
        )
        answer = await gateway.answer(request, spec)
        full = path == "/generate" if wanted.return_full_text is None else wanted.return_full_text

        def summary(tokens: list[Token]) -> dict[str, Any]:
            details = {
                "finish_reason": tokens[-1].finish,
                "generated_tokens": len(tokens),
                "input_length": len(prompt),
                "seed": sampling.seed if sampling.temperature else None,
            }
            text = body.inputs * full + "".join(token.text for token in tokens)
            return {"generated_text": text, "details": details if wanted.details else None}

        async def events() -> AsyncIterator[dict[str, Any]]:
            tokens = []
            async for _, token in answer.tokens:
                tokens.append(token)
                ending = summary(tokens) if token.finish else {"generated_text": None, "details": None}
                yield {"index": len(tokens), "token": _describe(token), **ending}

        if path == "/generate_stream" or body.stream:
            return bodies.stream(events(), error_body)
        result = summary(tokens := [token async for _, token in answer.tokens])
        if details := result.pop("details"):
            result["details"] = {**details, "prefill": [], "tokens": list(map(_describe, tokens))}
        return JSONResponse([result])

    return router


def _describe(token: Token) -> dict[str, Any]:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
