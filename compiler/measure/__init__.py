"""Builds, checks and times one candidate on a device, in children and under the device's lock."""
