"""What each worker process of `shoal serve`'s own cluster imports first."""

from shoal.actors.startup_gc import begin_startup

begin_startup()
