"""Prompts for the speculation benchmark. None of them was used to tune the planner."""

_INVENTORY = """class Inventory:
    def __init__(self):
        self.items = {}

    def add(self, name, count):
        if count <= 0:
            raise ValueError("count must be positive")
        self.items[name] = self.items.get(name, 0) + count

    def remove(self, name, count):
        if self.items.get(name, 0) < count:
            raise ValueError("not enough in stock")
        self.items[name] -= count
        if self.items[name] == 0:
            del self.items[name]

    def total(self):
        return sum(self.items.values())
"""

_RETRY = """async function fetchWithRetry(url, options, attempts) {
  let delay = 250;
  for (let attempt = 1; attempt <= attempts; attempt++) {
    try {
      const response = await fetch(url, options);
      if (response.ok) {
        return await response.json();
      }
      console.log("request failed with status", response.status);
    } catch (error) {
      console.log("request failed", error.message);
    }
    await new Promise((resolve) => setTimeout(resolve, delay));
    delay = Math.min(delay * 2, 8000);
  }
  throw new Error("giving up on " + url);
}
"""

_EDIT = "{}\n\n```\n{}```\n\nReply with the whole updated code and nothing else."

WORKLOADS = {
    "edits": [
        _EDIT.format("Rename the attribute `items` to `stock`.", _INVENTORY),
        _EDIT.format("Use `console.warn` in place of `console.log`.", _RETRY),
    ],
    "new code": [
        "Write a Python function that merges overlapping intervals, with a docstring and tests.",
        "Write a C function that reverses a singly linked list, and a main that shows it working.",
    ],
    "structured": [
        "Give a JSON array of six European capitals, each with the keys city, country, river and "
        "population.",
        "Write a docker-compose file with four services: web, worker, database and cache. Give "
        "each an image, a restart policy and two environment variables.",
    ],
    "prose": [
        "Write a short story about a lighthouse keeper who receives an unexpected letter.",
        "Explain to a newcomer how inflation affects savers and borrowers.",
    ],
}
