"""One `Backend` for each kind of device. No code outside this package tests a device's name."""

from tutelage.backends.cpu.backend import CpuBackend
from tutelage.backends.cuda.backend import CudaBackend
from tutelage.backends.mps import MpsBackend
from tutelage.backends.torch.backend import Backend
from tutelage.errors import UserError
from tutelage.hardware import redirect_compiler_caches
from tutelage.options import Device, Precision

# By torch's name for the device, in the order that `--device auto` tries them.
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (CudaBackend(), MpsBackend(), CpuBackend())}


def choose_device(wanted: Device, *, to_train: bool = False) -> Device:
    redirect_compiler_caches()
    if wanted == "auto":
        return next(b.name for b in BACKENDS.values() if (to_train or b.serves_by_default) and b.is_usable())
    if not BACKENDS[wanted].is_available():
        raise UserError(f"--device {wanted}: torch finds no such device here. Use --device cpu.")
    if not BACKENDS[wanted].is_usable():
        raise UserError(f"--device {wanted} has failed its check on this machine. Use --device cpu.")
    return wanted


def choose_precision(wanted: Precision, device: Device) -> Precision:
    return BACKENDS[device].training_precision() if wanted == "auto" else wanted
