"""The Ray Train backend of a private Ray, which listens only on loopback."""

from ray.train.backend import Backend
from ray.train.torch import TorchConfig


class _SharedCudaDevicesBackend(Backend):
    share_cuda_visible_devices = True


class NoProcessGroupConfig(TorchConfig):
    """Lets the workers create the process group. The one that Ray Train creates listens on every interface."""

    @property
    def backend_cls(self) -> type[Backend]:
        return _SharedCudaDevicesBackend
