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
