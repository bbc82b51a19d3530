//! Float images that kernels read at any point.

use std::fmt;

use bytemuck::{Pod, Zeroable};

use crate::{Addressing, Buffer, Device, Error, Filter, Result, Stream, retire};

/// Past this, an `f32` coordinate can no longer name each pixel.
const LONGEST_SIDE: usize = 1 << 22;

/// How a [`Sampler`] reads. The default is [`Filter::Nearest`] and [`Addressing::Clamp`].
#[derive(Clone, Copy, Debug, Default)]
pub struct SamplerOptions {
    filter: Filter,
    addressing: Addressing,
    computed: bool,
}

impl SamplerOptions {
    /// What it gives between the centres of pixels.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// What it finds outside the image.
    pub fn addressing(self, addressing: Addressing) -> Self {
        Self { addressing, ..self }
    }

    /// Leaves the texture hardware unused: it blends in steps of 1/256, and arithmetic does not.
    pub fn computed(self) -> Self {
        Self { computed: true, ..self }
    }
}

/// A copy of a 1-D or 2-D image on a GPU, which a kernel reads with `ls::sample`.
///
/// The texture hardware does the reading if the GPU has any that can; otherwise the same call
/// computes it. The kernel's source needs [`Source::with_samplers`](crate::Source::with_samplers).
/// Dropping a sampler waits for its GPU.
pub struct Sampler {
    handle: SamplerHandle,
    _image: Image,
}

/// What stands for a [`Sampler`] in a kernel's arguments: the twin of `ls::Sampler`.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct SamplerHandle {
    texture: u64,
    pixels: u64,
    size: [u32; 2],
    filter: u32,
    addressing: u32,
}

#[expect(dead_code, reason = "they are only dropped")]
enum Image {
    Hardware(Texture),
    Computed(Buffer),
}

impl Sampler {
    /// Copies `pixels`, in rows of `width`, to `stream`'s GPU and waits for that. One row is a 1-D
    /// image. A side has at most 2^22 pixels.
    pub fn new(stream: &Stream, pixels: &[f32], width: usize, options: SamplerOptions) -> Result<Self> {
        let (device, size) = (stream.device(), size_of_image(pixels.len(), width)?);
        stream.check_not_capturing()?;
        let largest = device.call(|driver| driver.largest_image(device.ordinal()))?;
        let fits = size[0] <= largest[0] && size[1] <= largest[1];
        let texture = if fits && !options.computed { Texture::new(stream, pixels, size, options)? } else { None };

        let (texture, pixels, image) = match texture {
            Some(made @ Texture { texture: Some(texture), .. }) => (texture, 0, Image::Hardware(made)),
            _ => {
                let buffer = device.allocate(size_of_val(pixels))?;
                stream.write(&buffer, pixels)?;
                (0, buffer.address(), Image::Computed(buffer))
            }
        };
        let (size, filter, addressing) =
            (size.map(|side| side as u32), options.filter as u32, options.addressing as u32);
        Ok(Self { handle: SamplerHandle { texture, pixels, size, filter, addressing }, _image: image })
    }

    /// What to put in a kernel's arguments. It is good on this GPU, until the sampler is dropped.
    pub fn handle(&self) -> SamplerHandle {
        self.handle
    }

    /// Whether the texture hardware does the reading.
    pub fn uses_hardware(&self) -> bool {
        self.handle.pixels == 0
    }
}

impl fmt::Debug for Sampler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sampler").field("handle", &self.handle).finish_non_exhaustive()
    }
}

fn size_of_image(pixels: usize, width: usize) -> Result<[usize; 2]> {
    if pixels == 0 || !pixels.is_multiple_of(width) {
        return Err(Error::invalid("pixels", format!("{pixels} do not make one or more rows of {width}")));
    }
    let height = pixels / width;
    if width.max(height) > LONGEST_SIDE {
        return Err(Error::invalid("pixels", format!("{width} by {height} has a side longer than {LONGEST_SIDE}")));
    }
    Ok([width, height])
}

struct Texture {
    device: Device,
    image: u64,
    texture: Option<u64>,
}

impl Texture {
    /// `None` where the hardware cannot read as `options` ask.
    fn new(stream: &Stream, pixels: &[f32], size: [usize; 2], options: SamplerOptions) -> Result<Option<Self>> {
        let device = stream.device();
        // SAFETY: the device is current.
        let image = device.call_beside_capture(|driver| unsafe { driver.create_image(size) })?;
        let mut this = Self { device, image, texture: None };
        // SAFETY: `this` keeps the image alive.
        this.texture = device.call_beside_capture(|driver| unsafe {
            driver.create_texture(image, options.filter, options.addressing)
        })?;
        if this.texture.is_none() {
            return Ok(None);
        }
        // SAFETY: `pixels` has the image's size, and the copy ends before its borrow does.
        let queued =
            device.call(|driver| unsafe { driver.write_image(image, size, pixels.as_ptr() as u64, stream.raw) });
        stream.synchronize().and(queued).map(|()| Some(this))
    }
}

impl Drop for Texture {
    fn drop(&mut self) {
        let Self { device, image, texture } = *self;
        retire::free_when_idle(device, move |driver| {
            // SAFETY: this was the last owner, and the work queued before it went has ended.
            let _ = unsafe {
                texture.map_or(Ok(()), |texture| driver.destroy_texture(texture)).and(driver.destroy_image(image))
            };
        });
    }
}
