from dataclasses import replace

import pytest

from leadout.config.speculative import SpeculativeConfig
from leadout.errors import OptionError


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "eagle3"}, "use dflash, mtp, ngram or none"),
        ({"num_speculative_tokens": "7"}, "must be a JSON int"),
        ({"num_speculative_tokens": 500}, "from 0 to 63"),
        ({"num_speculative_tokens": True}, "must be a JSON int"),
        ({"min_confidence": float("nan")}, "from 0 to 1"),
        ({"adaptive": 1}, "must be a JSON bool"),
        ({"quantization": "fp8"}, "use nvfp4, 8bit or none"),
        ({"depth": 3}, "unknown speculative setting 'depth'"),
        ({"method": "ngram", "model": "some/drafter"}, "takes no drafter model"),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(OptionError, match=message):
        SpeculativeConfig.parse(settings)


def test_a_changed_copy_is_checked_too():
    config = SpeculativeConfig.parse({"model": "some/drafter", "min_confidence": 1})
    assert replace(config, revision="v2").min_confidence == 1
    with pytest.raises(OptionError, match="from 0 to 63"):
        replace(config, num_speculative_tokens=-1)
