// What a test can ask of the virtual GPU. ../src/lib.rs wraps these for Rust and documents them.
#pragma once

#include <cstdint>

extern "C" {

// For the calling thread.
void vgpu_set_managed_is_reserved(bool reserved);
uint64_t vgpu_packets_submitted();
uint64_t vgpu_last_release_scope();

// For the whole process.
void vgpu_fail_allocation(uint64_t nth);
void vgpu_refuse_sizes_from(uint64_t bytes);
uint64_t vgpu_refusals();
bool vgpu_disarm();
bool vgpu_registration_failed_last();
void vgpu_wait_for_handlers();
uint64_t vgpu_live_device_allocations();
uint64_t vgpu_live_host_allocations();
uint64_t vgpu_live_managed_allocations();
uint64_t vgpu_live_registrations();
uint64_t vgpu_live_signals();
uint64_t vgpu_live_modules();
void vgpu_pause();
void vgpu_resume();
}
