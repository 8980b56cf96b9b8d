"""What the tables say: plain functions over DataFrames, with no drawing and no page."""
