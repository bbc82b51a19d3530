"""An exception that arises inside a dedup call comes out of it as it is."""

import numpy as np
import pytest
import torch
from interrupts import after_ctrl_c
from test_jagged import EXAMPLE, example

from longshore import _native, jagged


def test_ctrl_c_is_raised_whatever_the_call_was_about_to_say(place):
    arrays = example(place)
    offsets, indices = arrays[2:]
    for function, *arguments in [
        (_native.acc_weights_and_counts, place(np.ones(8, np.float32)), indices, 10),
        (_native.acc_weights_and_counts, place(np.ones(8, np.int16)), indices, 10),
        *[(_native.hash_size_cumsum, offsets, indices, size) for size in (0, -1, 1 << 70, 2.0, True, np.int64(2))],
        (_native.unique_indices, tuple(arrays), None, False, False, None, True),
    ]:
        with pytest.raises(KeyboardInterrupt):
            after_ctrl_c(function, *arguments)


@pytest.mark.parametrize("exception", [KeyboardInterrupt, ZeroDivisionError])
def test_what_a_number_raises_comes_through(exception):
    class Number:
        def __index__(self):
            raise exception

    class Scalar:
        def __index__(self):
            return 2

        @property
        def dtype(self):
            raise exception

    for batch_size in Number(), Scalar():
        with pytest.raises(exception):
            jagged.hash_size_cumsum(*map(np.array, EXAMPLE[2:]), batch_size)


def test_what_an_output_raises_comes_through_untouched():
    class UnreadableError(Exception):
        def __str__(self):
            read.append(self)  # Here a signal's handler could run, and what it raised would be lost.
            return ""

    class Full(torch.Tensor):
        def new_empty(self, *args, **kwargs):
            raise UnreadableError

    read = []
    with pytest.raises(UnreadableError):
        jagged.unique_indices(*(torch.tensor(values).as_subclass(Full) for values in EXAMPLE))
    assert not read
