"""The dedup where something stands between it and torch's allocator: a mode, a subclass or a transform."""

import numpy as np
import pytest
import torch
from test_jagged import EXAMPLE, RESULTS, lists
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from longshore import jagged

pytestmark = pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")


class Hollow(torch.Tensor):
    """A wrapper with no memory of its own."""

    @staticmethod
    def __new__(cls, like, offset):
        return cls._make_wrapper_subclass(cls, like.shape, like.stride(), offset, dtype=like.dtype)

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


SPOILERS = {
    "meta": lambda tensor: tensor.to("meta"),
    "shorter": lambda tensor: tensor[1:],
    "narrower": lambda tensor: tensor.to(torch.int8),
    "of another type": lambda tensor: tensor.view(torch.float64 if tensor.itemsize == 8 else torch.int32),
    "broadcast": lambda tensor: tensor[:1].expand(tensor.shape),
    "freed": freed,
    "hollow": lambda tensor: Hollow(tensor, 0),
    "hollow, at an offset": lambda tensor: Hollow(tensor, 64),
}


def calls(convert=lambda tensor: tensor):
    """Each entry point, with what it gives."""
    bases, groups, offsets, indices, reverse = (convert(torch.tensor(values)) for values in (*EXAMPLE, RESULTS[3]))
    weights, deduplicator = convert(torch.ones(8)), jagged.Deduplicator(bases, groups)
    return [
        (lambda: jagged.unique_indices(bases, groups, offsets, indices), RESULTS),
        (lambda: deduplicator.unique_indices(offsets, indices), RESULTS),
        (lambda: [deduplicator.enqueue(offsets, indices).reverse], RESULTS[3:]),
        (lambda: jagged.hash_size_cumsum(offsets, indices, 2), [[0, 8, 18, 23], [0, 1, 2, 3]]),
        (lambda: [jagged.acc_weights_and_counts(weights, reverse, 5)], [[[n, n] for n in (1, 2, 2, 1, 2)]]),
    ]


def strided(tensor):
    return tensor.repeat_interleave(2)[::2]


def assert_refused(call):
    # torch itself refuses to give the address of some wrappers.
    with pytest.raises((TypeError, ValueError, RuntimeError), match=r"cannot be used|access (the )?data pointer"):
        call()


@pytest.mark.parametrize("convert", [torch.clone, strided])
def test_real_tensors_under_a_fake_mode_are_refused(convert):
    for call, expected in calls(convert):
        with FakeTensorMode(allow_non_fake_inputs=True):
            assert_refused(call)
        assert lists(call()) == expected


@pytest.mark.parametrize("transform", ["functionalize", "grad"])
def test_outputs_that_a_transform_wraps_are_used_only_if_they_are_real(transform):
    for call, expected in calls():

        def attempt(x, call=call, expected=expected):
            if transform == "grad":
                assert_refused(call)
            else:
                assert lists(call()) == expected
            return x

        getattr(torch.func, transform)(attempt)(torch.tensor(1.0))


@pytest.mark.parametrize("mode", [TorchFunctionMode, TorchDispatchMode])
@pytest.mark.parametrize(("method", "convert"), [("new_empty", torch.clone), ("clone", strided)])
@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_what_a_mode_spoils_is_refused(mode, method, convert, spoil):
    class Spoiling(mode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs or {})
            return spoil(result) if func.__name__.startswith(method) else result

        __torch_dispatch__ = __torch_function__

    for call, _ in calls(convert):
        with Spoiling():
            assert_refused(call)


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_what_a_subclass_spoils_is_refused(spoil):
    class Spoiling(torch.Tensor):
        def new_empty(self, *args, **kwargs):
            return spoil(self.as_subclass(torch.Tensor).new_empty(*args, **kwargs))

    for call, _ in calls(lambda tensor: tensor.as_subclass(Spoiling)):
        assert_refused(call)


def test_a_copy_that_is_still_strided_is_refused():
    class Lazy(np.ndarray):
        def copy(self):
            return self

    assert_refused(lambda: jagged.unique_indices(*(np.repeat(values, 2)[::2].view(Lazy) for values in EXAMPLE)))


def test_real_memory_is_used_whoever_makes_it():
    class Tagged(torch.Tensor):
        pass

    for call, expected in calls(lambda tensor: strided(tensor).as_subclass(Tagged)):
        found = call()
        assert lists(found) == expected and {type(array) for array in found} == {Tagged}
    for call, expected in calls(strided):
        for mode in torch.device("meta"), torch.inference_mode():
            with mode:
                assert lists(call()) == expected
