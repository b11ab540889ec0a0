"""Waiting and stopping, shared by threads and async tasks: semaphores, queues and cancellation."""
