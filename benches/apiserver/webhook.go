// A mutating webhook on Go's standard library, with its default TLS. It decodes each review, and gives every pod the
// patch of a recorded answer.
//
// Usage: webhook ADDRESS CERTIFICATE KEY ANSWER
package main

import (
	"encoding/json"
	"log"
	"net/http"
	"os"
)

type admissionRequest struct {
	UID    string         `json:"uid"`
	Object map[string]any `json:"object"`
}

type admissionResponse struct {
	UID       string `json:"uid"`
	Allowed   bool   `json:"allowed"`
	PatchType string `json:"patchType,omitempty"`
	Patch     []byte `json:"patch,omitempty"`
}

type admissionReview struct {
	APIVersion string             `json:"apiVersion"`
	Kind       string             `json:"kind"`
	Request    *admissionRequest  `json:"request,omitempty"`
	Response   *admissionResponse `json:"response,omitempty"`
}

// An injector holds the answer for a pod.
type injector admissionResponse

func (forPod injector) ServeHTTP(out http.ResponseWriter, in *http.Request) {
	var review admissionReview
	if json.NewDecoder(in.Body).Decode(&review) != nil || review.Request == nil {
		http.Error(out, "not an AdmissionReview", http.StatusBadRequest)
		return
	}
	response := admissionResponse{Allowed: true}
	if review.Request.Object["kind"] == "Pod" {
		response = admissionResponse(forPod)
	}
	response.UID = review.Request.UID
	review.Request, review.Response = nil, &response
	out.Header().Set("Content-Type", "application/json")
	json.NewEncoder(out).Encode(review)
}

func main() {
	var recorded admissionReview
	text, err := os.ReadFile(os.Args[4])
	if err == nil {
		err = json.Unmarshal(text, &recorded)
	}
	if err == nil {
		err = http.ListenAndServeTLS(os.Args[1], os.Args[2], os.Args[3], injector(*recorded.Response))
	}
	log.Fatal(err)
}
