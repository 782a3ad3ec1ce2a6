from lazyshard.check import _job

_job.preload()
