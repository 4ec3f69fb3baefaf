"""The workflow of one request. Start reading at `workflow.py`."""
