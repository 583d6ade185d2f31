"""SGLang imports its compiled CPU kernels even where it will not call them, and PyPI has no build of them."""


def __getattr__(name):
    if not name.endswith("_cpu"):
        raise AttributeError(name)

    def missing(*arguments, **keywords):
        raise NotImplementedError(f"these tests have no sgl_kernel.{name}")

    return missing
