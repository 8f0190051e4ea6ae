"""A record of the localmaxxing leaderboard, as it is submitted and as it is listed."""

from typing import Any

from pydantic import ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

from leadout.tools.bench.results import Count, Figure, Hardware, Record, Share


class _Foreign(Record):
    model_config = ConfigDict(alias_generator=to_camel)


class EngineFlags(_Foreign):
    command_snippet: str | None = None
    spec_decoding: bool | None = None
    spec_method: str | None = None
    spec_num_tokens: Count | None = None
    spec_acceptance_rate: Share | None = None


class SpeedTest(_Foreign):
    """The members that a comparison shows. In a listing, null means unknown."""

    hf_id: str | None = None
    model_revision: str | None = None
    quantization: str | None = None
    engine_name: str | None = None
    engine_version: str | None = None
    engine_flags: EngineFlags | None = None
    hardware: Hardware | None = None
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    batch_size: Count | None = None
    ttft_ms: Figure | None = None
    tok_s_out: Figure | None = Field(None, alias="tokSOut")
    tok_s_prefill: Figure | None = Field(None, alias="tokSPrefill")
    tok_s_total: Figure | None = Field(None, alias="tokSTotal")
    verified_run: bool | None = None

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, record: Any) -> Any:
        """A listing nests what a submission has at its top level."""
        for name in ("model", "engine") if isinstance(record, dict) else ():
            if isinstance(record.get(name), dict):
                record = record[name] | record
        return record
