"""From a study to cells, chunks of seeds and summaries."""
