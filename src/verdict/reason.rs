//! Why a request ended as it did: the log field, the metric label and the audit annotation.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Reason {
    Ok,
    Denied,
    NotReview,
    Opaque,
    PatchUndecodable,
    PatchApply,
    PatchDecode,
    PatchInvalid,
    ErrorCode,
    HttpError,
    BadEnvelope,
    Unreachable,
    Hangup,
    Timeout,
    TooLarge,
    BufferFull,
    CheckLimit,
    Internal,
    Cancelled,
}

impl Reason {
    pub fn label(self) -> &'static str {
        match self {
            Self::Ok => "ok",
            Self::Denied => "denied",
            Self::NotReview => "not_review",
            Self::Opaque => "opaque",
            Self::PatchUndecodable => "patch_undecodable",
            Self::PatchApply => "patch_apply",
            Self::PatchDecode => "patch_decode",
            Self::PatchInvalid => "patch_invalid",
            Self::ErrorCode => "error_code",
            Self::HttpError => "http_error",
            Self::BadEnvelope => "bad_envelope",
            Self::Unreachable => "unreachable",
            Self::Hangup => "hangup",
            Self::Timeout => "timeout",
            Self::TooLarge => "too_large",
            Self::BufferFull => "buffer_full",
            Self::CheckLimit => "check_limit",
            Self::Internal => "internal",
            Self::Cancelled => "cancelled",
        }
    }

    pub fn is_bad_patch(self) -> bool {
        matches!(self, Self::PatchUndecodable | Self::PatchApply | Self::PatchDecode | Self::PatchInvalid)
    }

    /// The stage that finds a fault of this kind.
    pub fn stage(self) -> &'static str {
        match self {
            Self::PatchUndecodable | Self::PatchApply => "apply",
            Self::PatchDecode => "decode",
            Self::PatchInvalid => "validate",
            Self::ErrorCode | Self::HttpError | Self::BadEnvelope => "envelope",
            _ => "call",
        }
    }
}
