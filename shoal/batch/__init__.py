"""`shoal batch`: every row of a file is answered once, however often the job is interrupted."""
