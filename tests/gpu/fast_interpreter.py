"""Takes repeated work out of Triton's interpreter, where it is most of the time. No result changes."""

import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpretedFunction


def hasten(patch):
    _reuse_types(patch)
    _patch_the_language_once(patch)
    # The interpreter computes this check, and then ignores its result.
    patch.setattr(interpreter.interpreter_builder, "options", interpreter.InterpreterOptions(sanitize_overflow=False))


def _reuse_types(patch):
    make_type, make_tensor, numpy_type = tl.block_type.__init__, tl.tensor.__init__, interpreter._get_np_dtype
    types, tensors, numpy_types = {}, {}, {}

    def new_type(self, element_ty, shape):
        if (key := (element_ty.name, *[getattr(size, "value", size) for size in shape])) not in types:
            make_type(self, element_ty, shape)
        vars(self).update(types.setdefault(key, vars(self)))

    def new_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, handle, type)
            tensors[type.name] = vars(self) | {"handle": None}
        vars(self).update(tensors[type.name], handle=handle)

    def known_type(dtype):
        if dtype.name not in numpy_types:
            numpy_types[dtype.name] = numpy_type(dtype)
        return numpy_types[dtype.name]

    patch.setattr(tl.block_type, "__init__", new_type)
    patch.setattr(tl.tensor, "__init__", new_tensor)
    patch.setattr(interpreter, "_get_np_dtype", known_type)


def _patch_the_language_once(patch):
    """Each call of one `triton.jit` function from another would replace all of `triton.language` again."""
    launch, call, patched = GridExecutor.__call__, InterpretedFunction.__call__, set()

    def new_launch(self, *args, **kwargs):
        patched.clear()
        patched.add(self.fn.__module__)
        return launch(self, *args, **kwargs)

    def new_call(self, *args, **kwargs):
        if self.fn.__module__ in patched:
            return self.rewrite()(*args, **kwargs)
        patched.add(self.fn.__module__)
        return call(self, *args, **kwargs)

    patch.setattr(GridExecutor, "__call__", new_launch)
    patch.setattr(InterpretedFunction, "__call__", new_call)
