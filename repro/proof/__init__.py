"""Takes cells through the flow: predict, train on ranks, replay on one device, judge, fix, and judge again."""
