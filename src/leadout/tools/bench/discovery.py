"""What a server says about itself."""

from typing import Any

from leadout.errors import OptionError
from leadout.tools.bench.client import Client, FailedRequestError, UnusableServerError
from leadout.tools.bench.reply import decode
from leadout.tools.bench.results import ServerInfo
from leadout.tools.bench.text import printable

# By a model's `owned_by`. The names on the right are the leaderboard's.
_ENGINES = {"leadout": "leadout", "vllm": "vllm", "llamacpp": "llama.cpp", "sglang": "sglang"}


async def discover(client: Client, model: str | None) -> ServerInfo:
    card = await _card(client, model)
    engine = _ENGINES.get(_text(card.get("owned_by")) or "")
    context, quantization = card.get("max_model_len") or card.get("context_length"), None
    if engine == "llama.cpp":
        props = await client.optional("/props")
        # A slot's context, which may be far less than the model was trained for.
        slot = _member(props, "default_generation_settings", "n_ctx")
        context = slot or _member(card, "meta", "n_ctx")
        version, checkpoint = props.get("build_info"), props.get("model_path")
        quantization = props.get("model_ftype")
    else:
        version, checkpoint = (await client.optional("/version")).get("version"), card.get("root")
    return ServerInfo(
        url=client.endpoint.root,
        engine=engine,
        engine_version=None if version == "unknown" else _text(version),
        model=card["id"],
        checkpoint=_text(checkpoint),
        revision=_text(card.get("revision")),
        quantization=_text(quantization),
        context_tokens=context if isinstance(context, int) and context > 0 else None,
    )


async def _card(client: Client, model: str | None) -> dict[str, Any]:
    url = f"{client.endpoint.api}/models"
    try:
        listed = _member(decode(await client.fetch(url)), "data")
    except ValueError:
        listed = None
    except FailedRequestError as error:
        if error.status not in (404, 405):
            raise
        listed = None
    cards = [c for c in listed if _text(_member(c, "id"))] if isinstance(listed, list) else []
    if not cards:
        if model is None:
            raise UnusableServerError(f"{url} lists no model; check the URL, or give --model")
        return {"id": model}
    for card in cards:
        if model in (None, card["id"]):
            return dict(card)
    names = printable(", ".join(card["id"] for card in cards), 300)
    raise OptionError(f"--model {model} is not served there; it serves {names}")


def _member(value: Any, *path: str) -> Any:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value


def _text(value: object) -> str | None:
    return value if isinstance(value, str) and value else None
