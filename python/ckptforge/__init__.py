"""ckptforge is a command. This package holds only its driver for Ray clusters, `ckptforge.ray_driver`."""
