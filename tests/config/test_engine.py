import pytest

from leadout.config.engine import EngineOptions
from leadout.errors import OptionError


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"dense_precision": "fp8"}, "one of auto, checkpoint, 8bit, 6bit, 5bit, nvfp4, not 'fp8'"),
        ({"quantization": "auto"}, "one of checkpoint, nvfp4, 8bit, not 'auto'"),
        ({"backend": None}, "backend must be one of"),
        ({"max_num_seqs": 0}, "max_num_seqs must be a whole number of at least 1"),
        ({"threads": 2.0}, "threads must be a whole number"),
    ],
)
def test_a_field_is_checked_by_its_type(option, message):
    with pytest.raises(OptionError, match=message):
        EngineOptions(model="m", **option)
