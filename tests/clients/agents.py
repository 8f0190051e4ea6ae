"""How each agent is set up and started, and what the scripted model asks of it."""

import base64
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path

from support.chat_models import call
from support.scripted import MODEL

CONTEXT_TOKENS = 131_072
# Eight by eight black pixels.
IMAGE_BASE64 = (
    "iVBORw0KGgoAAAANSUhEUgAAAAgAAAAICAAAAADhZOFXAAAADElEQVR4nGNgoA4AAABIAAEuuDx+AAAAAElFTkSuQmCC"
)


@dataclass(frozen=True)
class Step:
    """A reply of the model, and how the next request shows that the agent acted on it."""

    # What the next request brings.
    outcome: str
    reply: str
    # The next prompt must hold this more often than the last did.
    evidence: str = ""
    brings_image: bool = False


@dataclass(frozen=True)
class Invocation:
    arguments: list[str]
    stdin: str = ""


class Agent(ABC):
    program: str

    def __init__(self, url: str, home: Path, project: Path) -> None:
        self.url = url
        self.home = home
        self.project = project
        self.image = project / "picture.png"
        self.image.write_bytes(base64.b64decode(IMAGE_BASE64))

    @abstractmethod
    def configure(self) -> dict[str, str]:
        """Write the set-up of docs/clients.md, and give its environment variables."""

    @abstractmethod
    def start_with_image(self, prompt: str) -> Invocation: ...

    @abstractmethod
    def resume(self, prompt: str) -> Invocation: ...

    @abstractmethod
    def read_call(self, path: Path) -> str: ...

    def image_call(self) -> str:
        return self.read_call(self.image)

    def special_tool_steps(self) -> list[Step]:
        return []

    def asks_for_summary(self, body: dict) -> bool:
        return not body.get("tools")


class ClaudeCode(Agent):
    program = "claude"

    def configure(self) -> dict[str, str]:
        return {
            "ANTHROPIC_BASE_URL": self.url,
            "ANTHROPIC_AUTH_TOKEN": "sesame",
            "ANTHROPIC_MODEL": MODEL,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(CONTEXT_TOKENS),
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }

    def start_with_image(self, prompt: str) -> Invocation:
        source = {"type": "base64", "media_type": "image/png", "data": IMAGE_BASE64}
        content = [{"type": "text", "text": prompt}, {"type": "image", "source": source}]
        line = json.dumps({"type": "user", "message": {"role": "user", "content": content}})
        formats = "--input-format=stream-json", "--output-format=stream-json"
        return Invocation(["--print", "--verbose", *formats], line + "\n")

    def resume(self, prompt: str) -> Invocation:
        return Invocation(["--print", "--continue", prompt])

    def read_call(self, path: Path) -> str:
        return call("Read", file_path=path)

    def special_tool_steps(self) -> list[Step]:
        return [
            Step("late tool's schema", call("ToolSearch", query="select:CronList"), "cron jobs"),
            Step("late tool's result", call("CronList"), "No scheduled jobs"),
        ]

    def asks_for_summary(self, body: dict) -> bool:
        return "<summary>" in json.dumps(body["messages"][-1])


class Codex(Agent):
    program = "codex"

    def configure(self) -> dict[str, str]:
        (self.home / ".codex").mkdir()
        settings = {
            **self.model_settings(),
            "model_provider": "leadout",
            "model_providers.leadout.name": "Leadout",
            "model_providers.leadout.base_url": f"{self.url}/v1",
            "model_providers.leadout.wire_api": "responses",
            "model_providers.leadout.env_key": "LEADOUT_KEY",
        }
        lines = (f"{key} = {json.dumps(value)}\n" for key, value in settings.items())
        (self.home / ".codex" / "config.toml").write_text("".join(lines))
        return {"LEADOUT_KEY": "sesame"}

    def model_settings(self) -> dict[str, object]:
        return {"model": MODEL, "model_context_window": CONTEXT_TOKENS}

    def start_with_image(self, prompt: str) -> Invocation:
        return self._exec(prompt, f"--image={self.image}")

    def resume(self, prompt: str) -> Invocation:
        return self._exec("resume", "--last", prompt)

    def read_call(self, path: Path) -> str:
        return call("exec_command", cmd=f"cat {path.name}")

    def image_call(self) -> str:
        return call("view_image", path=self.image)

    def _exec(self, *arguments: str) -> Invocation:
        return Invocation(
            ["exec", "--skip-git-repo-check", "--sandbox=workspace-write", *arguments]
        )


class CodexWithCatalog(Codex):
    """Codex offers `apply_patch` and `tool_search` only to a model that its catalog describes."""

    def model_settings(self) -> dict[str, object]:
        model = {
            "slug": MODEL,
            "display_name": MODEL,
            "base_instructions": "You are a coding agent.",
            "apply_patch_tool_type": "freeform",
            "supports_search_tool": True,
            "shell_type": "unified_exec",
            "truncation_policy": {"mode": "tokens", "limit": 10000},
            "supported_reasoning_levels": [],
            "experimental_supported_tools": [],
            "support_verbosity": False,
            "supported_in_api": True,
            "visibility": "list",
            "priority": 0,
        }
        catalog = self.home / ".codex" / "models.json"
        catalog.write_text(json.dumps({"models": [model]}))
        return {**super().model_settings(), "model_catalog_json": str(catalog)}

    def special_tool_steps(self) -> list[Step]:
        (patched := self.project / "patched.txt").unlink(missing_ok=True)
        patch = f"*** Begin Patch\n*** Add File: {patched.name}\n+hello\n*** End Patch\n"
        return [
            Step("apply_patch's result", call("apply_patch", input=patch), f"A {patched.name}"),
            Step("late tool's schema", call("tool_search", query="goal"), "token_budget"),
            Step("late tool's result", call("goals.get_goal"), "remainingTokens"),
        ]


class OpenCode(Agent):
    program = "opencode"

    def configure(self) -> dict[str, str]:
        model = {
            "limit": {"context": CONTEXT_TOKENS, "output": 32000},
            # Without this opencode leaves images out itself, and the server would see none.
            "modalities": {"input": ["text", "image"], "output": ["text"]},
        }
        provider = {
            "npm": "@ai-sdk/openai-compatible",
            "options": {"baseURL": f"{self.url}/v1", "apiKey": "sesame"},
            "models": {MODEL: model},
        }
        settings = {"model": f"leadout/{MODEL}", "provider": {"leadout": provider}}
        (self.project / "opencode.json").write_text(json.dumps(settings))
        return {}

    def start_with_image(self, prompt: str) -> Invocation:
        return Invocation(["run", prompt, f"--file={self.image}"])

    def resume(self, prompt: str) -> Invocation:
        return Invocation(["run", "--continue", prompt])

    def read_call(self, path: Path) -> str:
        return call("read", filePath=path)


AGENTS: dict[str, type[Agent]] = {
    "claude": ClaudeCode,
    "codex": Codex,
    "codex-catalog": CodexWithCatalog,
    "opencode": OpenCode,
}
