//! [`Textures`] over `libcuda`.

use std::ffi::c_int;
use std::ptr::null;

use super::Cuda;
use super::sys::*;
use crate::library::call;
use crate::{Addressing, Filter, RawStream, Result, Textures};

impl Textures for Cuda {
    fn largest_image(&self, ordinal: u32) -> Result<[usize; 2]> {
        let device = self.device(ordinal)?;
        let limit = |which| call!(self.cuDeviceGetAttribute(out, which, device)).map(|value: c_int| value as usize);
        Ok([limit(CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_WIDTH)?, limit(CU_DEVICE_ATTRIBUTE_MAXIMUM_TEXTURE2D_HEIGHT)?])
    }

    unsafe fn create_image(&self, [width, height]: [usize; 2]) -> Result<u64> {
        let shape = CUDA_ARRAY_DESCRIPTOR { Width: width, Height: height, Format: CU_AD_FORMAT_FLOAT, NumChannels: 1 };
        call!(self.cuArrayCreate_v2(out, &shape))
    }

    unsafe fn write_image(
        &self,
        image: u64,
        [width, height]: [usize; 2],
        pixels: u64,
        stream: RawStream,
    ) -> Result<()> {
        let row = width * size_of::<f32>();
        let copy = CUDA_MEMCPY2D {
            srcMemoryType: CU_MEMORYTYPE_HOST,
            srcHost: pixels,
            srcPitch: row,
            dstMemoryType: CU_MEMORYTYPE_ARRAY,
            dstArray: image,
            WidthInBytes: row,
            Height: height,
            ..Default::default()
        };
        call!(self.cuMemcpy2DAsync_v2(&copy, stream))
    }

    unsafe fn destroy_image(&self, image: u64) -> Result<()> {
        call!(self.cuArrayDestroy(image))
    }

    unsafe fn create_texture(&self, image: u64, filter: Filter, addressing: Addressing) -> Result<Option<u64>> {
        let mode = match addressing {
            Addressing::Wrap => CU_TR_ADDRESS_MODE_WRAP,
            Addressing::Clamp => CU_TR_ADDRESS_MODE_CLAMP,
            Addressing::Mirror => CU_TR_ADDRESS_MODE_MIRROR,
            Addressing::Border => CU_TR_ADDRESS_MODE_BORDER,
        };
        let description = CUDA_TEXTURE_DESC {
            addressMode: [mode; 3],
            filterMode: if filter == Filter::Linear { CU_TR_FILTER_MODE_LINEAR } else { CU_TR_FILTER_MODE_POINT },
            flags: CU_TRSF_NORMALIZED_COORDINATES,
            ..Default::default()
        };
        let resource = CUDA_RESOURCE_DESC { resType: CU_RESOURCE_TYPE_ARRAY, hArray: image, ..Default::default() };
        call!(self.cuTexObjectCreate(out, &resource, &description, null())).map(Some)
    }

    unsafe fn destroy_texture(&self, texture: u64) -> Result<()> {
        call!(self.cuTexObjectDestroy(texture))
    }
}
