"""Prompts to time speculation on."""

SAMPLING = {"greedy": {"temperature": 0}, "0.7, top-p 0.95": {"temperature": 0.7, "top_p": 0.95}}

_ACCOUNT = """class Account:
    def __init__(self, owner, opening):
        self.owner = owner
        self.balance = opening
        self.history = []

    def deposit(self, amount):
        if amount <= 0:
            raise ValueError("a deposit must be positive")
        self.balance += amount
        self.history.append(("deposit", amount))

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("insufficient funds")
        self.balance -= amount
        self.history.append(("withdrawal", amount))
"""

_DEBOUNCE = """function debounce(callback, wait) {
  let timer = null;
  function debounced(...args) {
    if (timer !== null) {
      clearTimeout(timer);
    }
    timer = setTimeout(() => {
      timer = null;
      callback.apply(this, args);
    }, 300);
  }
  debounced.cancel = () => {
    clearTimeout(timer);
    timer = null;
  };
  return debounced;
}
"""

_WORDS = """fn count_words(text: &str) -> HashMap<String, usize> {
    let mut counts = HashMap::new();
    for line in text.lines() {
        for word in line.split_whitespace() {
            let cleaned = word.trim_matches(|c: char| !c.is_alphanumeric());
            if cleaned.is_empty() {
                continue;
            }
            *counts.entry(cleaned.to_lowercase()).or_insert(0) += 1;
        }
    }
    counts
}
"""

_EDIT = "{}\n\n```\n{}```\n\nReply with the whole updated code and nothing else."

WORKLOADS = {
    "edits": [
        _EDIT.format("Rename the attribute `balance` to `funds`.", _ACCOUNT),
        _EDIT.format("Fix the bug: the delay should be `wait`, not a constant.", _DEBOUNCE),
        _EDIT.format("Also skip words that are shorter than three letters.", _WORDS),
    ],
    "new code": [
        "Write a Python function that finds the shortest path in a grid with walls, with tests.",
        "Write a C++ class for a fixed-size ring buffer.",
        "Write a Bash script that keeps only the five newest backups in a folder.",
    ],
    "structured": [
        "Give a JSON array of six chemical elements, each with the keys name, symbol, number and "
        "group.",
        "Write a Kubernetes manifest with a Deployment and a Service for an nginx server.",
        "Give a CSV table of ten employees with id, name, department, city and start date.",
    ],
    "prose": [
        "Write a short story about a baker who opens her shop during a snowstorm.",
        "Explain to a newcomer how vaccines train the immune system.",
        "Argue for and against a four-day working week.",
    ],
}
