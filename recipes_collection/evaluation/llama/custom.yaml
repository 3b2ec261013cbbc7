# No task of its own: set tasks, custom_tasks or both.
tasks: []
