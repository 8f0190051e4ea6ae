from benchmarks.__main__ import main
from benchmarks.speculation import drafter, questions


def test_no_measured_prompt_begins_as_a_training_question_does():
    openings = [
        opening.format(language)
        for line in questions.OPENINGS.strip().splitlines()
        for opening in line.strip().split("|")
        for language in questions.LANGUAGES
    ]
    prompts = [line.strip() for text in drafter.PROMPTS.values() for line in text.splitlines()]
    assert not [prompt for prompt in prompts if prompt.startswith(tuple(openings))]


def test_three_servers_give_a_row_for_each_sampling(tiny_model, tiny_drafters, monkeypatch, capsys):
    monkeypatch.setattr(drafter, "PROMPTS", {"Prose": "Hello.\nWho are you?"})
    monkeypatch.setattr(drafter, "MAX_TOKENS", 16)
    main(
        [
            "drafter",
            "measure",
            str(tiny_model()),
            str(tiny_drafters["laguna"].folder),
            "--threads=1",
        ]
    )
    rows = [line for line in capsys.readouterr().out.splitlines() if line.startswith("| Prose")]
    assert [row.count("|") for row in rows] == [8, 8]
