"""Running a study: its layout on the hardware, its workers, and its progress."""
