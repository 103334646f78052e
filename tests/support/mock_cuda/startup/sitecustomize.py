"""JAX starts its CUDA plugin only where it finds the driver's device file."""

import os.path


def _exists(path, really_exists=os.path.exists):
    return path == "/dev/nvidiactl" or really_exists(path)


os.path.exists = _exists
