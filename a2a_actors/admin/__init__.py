"""Operating an agent: find a task, see why it failed, retry it, and export or erase a user's data."""

from .store_admin import Admin as Admin, open_admin as open_admin
