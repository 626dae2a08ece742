"""The relay is a process beside a client. It attaches the client's mailboxes to the servers on this
host, forwards every call that they cannot take, and ends any call that nobody answers.

It is a process because a thread would have to wait for its caller's GIL.
"""
