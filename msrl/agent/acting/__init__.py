"""Acting and scoring: a policy's predictions, its episodes, and their statistics, videos and datasets."""
