//! Kerberos credentials from a given keytab or cache, for which `libgssapi` has no safe call.

use std::ffi::CString;
use std::ptr::null_mut;

use libgssapi::credential::Cred;
use libgssapi::error::{Error, MajorFlags};
use libgssapi_sys as sys;

/// A client's credentials. `store` has MIT's keys, such as `client_keytab` and `ccache`. It may
/// wait for the KDC.
pub fn acquire(principal: Option<&CString>, store: &[(CString, CString)]) -> Result<Cred, Error> {
    let element = |(key, value): &(CString, CString)| sys::gss_key_value_element_desc {
        key: key.as_ptr(),
        value: value.as_ptr(),
    };
    let mut elements: Vec<_> = store.iter().map(element).collect();
    let store = sys::gss_key_value_set_desc {
        count: elements.len() as u32,
        elements: elements.as_mut_ptr(),
    };
    let (mut major, mut minor, mut name, mut credentials) = (0, 0, null_mut(), null_mut());
    if let Some(principal) = principal {
        let mut text = sys::gss_buffer_desc {
            length: principal.count_bytes(),
            value: principal.as_ptr().cast_mut().cast(),
        };
        // SAFETY: the call only reads `text`, which outlives it. A null type asks for the default.
        major = unsafe { sys::gss_import_name(&mut minor, &mut text, null_mut(), &mut name) };
    }
    if major == 0 {
        // SAFETY: `store` and its strings outlive the call, which may be given null for the name,
        // the mechanisms and the last two results. The name is ours, and is not used afterwards.
        unsafe {
            let usage = sys::GSS_C_INITIATE as sys::gss_cred_usage_t;
            major = sys::gss_acquire_cred_from(
                &mut minor,
                name,
                u32::MAX,
                null_mut(),
                usage,
                &store,
                &mut credentials,
                null_mut(),
                null_mut(),
            );
            sys::gss_release_name(&mut 0, &mut name);
        }
    }
    if major != 0 {
        return Err(Error { major: MajorFlags::from_bits_retain(major), minor });
    }
    // SAFETY: the call has succeeded, so the handle is valid, and nothing else owns it.
    Ok(unsafe { Cred::from_c(credentials) })
}
