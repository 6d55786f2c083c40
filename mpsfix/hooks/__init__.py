"""The few places where fixes meet a program. Each hands its fixes a typed call."""
