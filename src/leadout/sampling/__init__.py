"""From a row of logits to a token: options, logit edits, grammars and noise."""
