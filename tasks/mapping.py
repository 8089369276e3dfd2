"""The task that ends every flow which writes the lake."""

from buslake.jobs import mapping
from buslake.tasks.runner import step_task

refresh_mapping = step_task(mapping.refresh_mapping, lambda count: f"buslake.duckdb maps {count:,} tables")
