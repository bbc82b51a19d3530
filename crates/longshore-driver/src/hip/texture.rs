//! [`Textures`] over `libamdhip64`.

use std::ffi::c_int;
use std::ptr::null;

use super::Hip;
use super::sys::*;
use crate::library::call;
use crate::{Addressing, Error, Filter, RawStream, Result, Textures};

impl Textures for Hip {
    fn largest_image(&self, ordinal: u32) -> Result<[usize; 2]> {
        let attribute =
            |which| call!(self.hipDeviceGetAttribute(out, which, ordinal as c_int)).map(|value: c_int| value as usize);
        if attribute(hipDeviceAttributeImageSupport)? == 0 {
            return Ok([0, 0]);
        }
        Ok([attribute(hipDeviceAttributeMaxTexture2DWidth)?, attribute(hipDeviceAttributeMaxTexture2DHeight)?])
    }

    unsafe fn create_image(&self, [width, height]: [usize; 2]) -> Result<u64> {
        let shape = HIP_ARRAY_DESCRIPTOR { Width: width, Height: height, Format: HIP_AD_FORMAT_FLOAT, NumChannels: 1 };
        call!(self.hipArrayCreate(out, &shape))
    }

    unsafe fn write_image(
        &self,
        image: u64,
        [width, height]: [usize; 2],
        pixels: u64,
        stream: RawStream,
    ) -> Result<()> {
        let row = width * size_of::<f32>();
        call!(self.hipMemcpy2DToArrayAsync(image, 0, 0, pixels, row, row, height, hipMemcpyHostToDevice, stream))
    }

    unsafe fn destroy_image(&self, image: u64) -> Result<()> {
        call!(self.hipArrayDestroy(image))
    }

    unsafe fn create_texture(&self, image: u64, filter: Filter, addressing: Addressing) -> Result<Option<u64>> {
        let mode = match addressing {
            Addressing::Wrap => HIP_TR_ADDRESS_MODE_WRAP,
            Addressing::Clamp => HIP_TR_ADDRESS_MODE_CLAMP,
            Addressing::Mirror => HIP_TR_ADDRESS_MODE_MIRROR,
            Addressing::Border => HIP_TR_ADDRESS_MODE_BORDER,
        };
        let description = HIP_TEXTURE_DESC {
            addressMode: [mode; 3],
            filterMode: if filter == Filter::Linear { HIP_TR_FILTER_MODE_LINEAR } else { HIP_TR_FILTER_MODE_POINT },
            flags: HIP_TRSF_NORMALIZED_COORDINATES,
            ..Default::default()
        };
        let resource = HIP_RESOURCE_DESC { resType: HIP_RESOURCE_TYPE_ARRAY, hArray: image, ..Default::default() };
        match call!(self.hipTexObjectCreate(out, &resource, &description, null())) {
            // gfx90a has images, but cannot blend their floats.
            Err(Error::Call { code, .. }) if code == hipErrorNotSupported => Ok(None),
            made => made.map(Some),
        }
    }

    unsafe fn destroy_texture(&self, texture: u64) -> Result<()> {
        call!(self.hipTexObjectDestroy(texture))
    }
}
