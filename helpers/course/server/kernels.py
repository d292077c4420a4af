"""Kernels that guide the learner from their first cell, though a restart has undone every import."""

from jupyter_client.kernelspec import NATIVE_KERNEL_NAME, KernelSpec, KernelSpecManager


class GuidedKernels(KernelSpecManager):
    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        spec = super().get_kernel_spec(kernel_name)
        if kernel_name == NATIVE_KERNEL_NAME and "ipykernel_launcher" in spec.argv:
            spec.argv = [*spec.argv, "--ext=helpers.course.notebook"]
        return spec
